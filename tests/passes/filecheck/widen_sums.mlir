// RUN: roicomp opt %s -p 'roi-to-taps,roi-widen-sums' | filecheck %s

func.func @main(%x: tensor<1x2x3x3xf32>, %boxes: tensor<?x4xf32>, %batch: tensor<?xi32>, %scale: tensor<f32>, %g: tensor<?x2x1x1xf32>) -> tensor<1x2x3x3xf32> {
  %dx = roi.align %x boxes(%boxes) batch(%batch) scalars(%scale) cotangent(%g) {size = array<i64: 1, 1>, padded = false, ratio = 2, aligned = true, mode = "avg", wrt = "maps"} : tensor<1x2x3x3xf32>
  func.return %dx : tensor<1x2x3x3xf32>
}

// CHECK: taps.accumulate {{.*}} : tensor<1x2x3x3xf64>
// CHECK: taps.map {{.*}} : tensor<1x2x3x3xf32>
