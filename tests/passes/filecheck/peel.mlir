// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-peel{axis=d0}' | filecheck %s

func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = roi.neg %x : tensor<?xf32>
  func.return %y : tensor<?xf32>
}

// CHECK:      simd.line_offset
// CHECK:      scf.for %d0_end
// CHECK:        simd.store {{.*}} mask(
// CHECK:        scf.for %d0_line
// CHECK-NOT:      mask(
