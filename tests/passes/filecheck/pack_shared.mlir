// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-pack-shared' | filecheck %s

func.func @main(%x: tensor<?x32x?x?xf32>, %boxes: tensor<?x4xf32>, %batch: tensor<?xi32>, %scale: tensor<f32>) -> tensor<?x32x2x3xf32> {
  %y = roi.align %x boxes(%boxes) batch(%batch) scalars(%scale) {size = array<i64: 2, 3>, padded = false, ratio = 2, aligned = true, mode = "avg"} : tensor<?x32x2x3xf32>
  func.return %y : tensor<?x32x2x3xf32>
}

// CHECK:     %shared = simd.alloc
// CHECK:     simd.nest {label = "pack", role = "copy"}
// CHECK:       simd.parallel
// CHECK:     simd.nest {label = "align", role = "gather"
// CHECK-NOT:   simd.image %x
// CHECK:       simd.image %shared
// CHECK-NOT:   simd.image %x
