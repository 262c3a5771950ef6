// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-interchange{axes=d2,d0}' | filecheck %s

func.func @main(%x: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %y = roi.neg %x : tensor<2x3x4xf32>
  func.return %y : tensor<2x3x4xf32>
}

// CHECK:      scf.for %d2
// CHECK-NEXT:   scf.for %d1
// CHECK-NEXT:     scf.for %d0
// CHECK-NEXT:       memref.load %x[%d0, %d1, %d2]
