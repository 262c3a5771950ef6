// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-unswitch{axis=p}' | filecheck %s

func.func @main(%image: tensor<1x1x?x?xf32>, %matrices: tensor<?x6xf32>, %batch: tensor<?xi32>, %size: tensor<?x?x0xui8>, %fill: tensor<1xf32>) -> tensor<?x1x?x?xf32> {
  %y = roi.warp_affine %image boxes(%matrices) batch(%batch) params(%size, %fill) {padded = false, filter = "bilinear", border = "replicate", inverse = true, filled = false, rounded = "no"} : tensor<?x1x?x?xf32>
  func.return %y : tensor<?x1x?x?xf32>
}

// CHECK:     scf.for %r
// CHECK:       scf.if
// CHECK:         axis = "special_q"
// CHECK:         axis = "special_p"
// CHECK:       } else {
// CHECK-NOT:     simd.special
// CHECK:         axis = "q"
// CHECK:         axis = "p"
