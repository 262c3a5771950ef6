// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-specialize{axis=d1 below=8 at=d0}' | filecheck %s

func.func @main(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %y = roi.neg %x : tensor<?x?xf32>
  func.return %y : tensor<?x?xf32>
}

// CHECK:     scf.if
// CHECK:         axis = "short_d1"
// CHECK:       axis = "short_d0"
// CHECK:     else
// CHECK:         axis = "d1"
// CHECK:       axis = "d0"
