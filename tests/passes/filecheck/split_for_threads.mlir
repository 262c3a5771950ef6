// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-split-for-threads{axis=d1}' | filecheck %s

func.func @main(%x: tensor<2x?xf32>) -> tensor<2x?xf32> {
  %y = roi.neg %x : tensor<2x?xf32>
  func.return %y : tensor<2x?xf32>
}

// CHECK: simd.thread_count
// CHECK: scf.for %d0
// CHECK:   scf.for %d1_part
// CHECK:     scf.for %d1
