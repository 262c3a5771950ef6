// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-partition{axis=q}' | filecheck %s

func.func @main(%masks: tensor<?x1x?x?xf32>, %size: tensor<?x?x0xui8>, %boxes: tensor<?x4xf32>, %level: tensor<f32>) -> tensor<?x1x?x?xf32> {
  %y = roi.paste_masks %masks params(%size, %boxes, %level) {covers = "box", thresholded = false} : tensor<?x1x?x?xf32>
  func.return %y : tensor<?x1x?x?xf32>
}

// CHECK:     scf.for %r
// CHECK-NOT:   memref.load %image
// CHECK:       axis = "q_out"
// CHECK:       memref.load %image
// CHECK:       axis = "q"
// CHECK-NOT:   memref.load %image
// CHECK:       axis = "q_out"
