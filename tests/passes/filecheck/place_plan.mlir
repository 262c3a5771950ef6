// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-place-plan{at=r}' | filecheck %s

func.func @main(%x: tensor<?x32x?x?xf32>, %boxes: tensor<?x4xf32>, %batch: tensor<?xi32>, %scale: tensor<f32>) -> tensor<?x32x2x3xf32> {
  %y = roi.align %x boxes(%boxes) batch(%batch) scalars(%scale) {size = array<i64: 2, 3>, padded = false, ratio = 2, aligned = true, mode = "avg"} : tensor<?x32x2x3xf32>
  func.return %y : tensor<?x32x2x3xf32>
}

// CHECK-NOT: label = "plan"
// CHECK:     simd.nest {label = "align", role = "gather"
// CHECK:       scf.for %r
// CHECK:         %pixels = simd.alloc {{.*}} : memref<1x
// CHECK:         memref.store %{{.*}}, %pixels[
// CHECK:         scf.for %c
// CHECK:           memref.load %pixels[
