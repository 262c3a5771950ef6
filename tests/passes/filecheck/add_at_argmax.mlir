// RUN: roicomp opt %s -p 'roi-to-taps,roi-add-at-argmax' | filecheck %s

func.func @main(%x: tensor<1x3x?x?xf32>, %boxes: tensor<8x4xf32>, %batch: tensor<8xi32>, %scale: tensor<f32>,
    %g: tensor<8x3x2x2xf32>, %saved: tensor<8x3x2x2xi32>) -> tensor<1x3x?x?xf32> {
  %dx = roi.pool %x boxes(%boxes) batch(%batch) scalars(%scale) cotangent(%g) saved(%saved)
      {size = array<i64: 2, 2>, padded = false, argmax = false, wrt = "maps"} : tensor<1x3x?x?xf32>
  func.return %dx : tensor<1x3x?x?xf32>
}

// CHECK: taps.accumulate
// CHECK-NOT: taps.scatter
// CHECK: taps.indexed_add
