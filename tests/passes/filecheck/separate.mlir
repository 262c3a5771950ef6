// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-separate{at=c}' | filecheck %s

func.func @main(%x: tensor<?x32x?x?xf32>, %boxes: tensor<?x4xf32>, %batch: tensor<?xi32>, %scale: tensor<f32>) -> tensor<?x32x2x3xf32> {
  %y = roi.align %x boxes(%boxes) batch(%batch) scalars(%scale) {size = array<i64: 2, 3>, padded = false, ratio = 2, aligned = true, mode = "avg"} : tensor<?x32x2x3xf32>
  func.return %y : tensor<?x32x2x3xf32>
}

// CHECK:     scf.for %c
// CHECK:       scf.for %row_p
// CHECK:         scf.for %x
// CHECK:           scf.for %i
// CHECK:             memref.load %image[
// CHECK:           memref.store %{{.*}}, %rows[%row_p, %x
// CHECK:       scf.for %q
// CHECK-NOT:     %image
// CHECK:         scf.for %j
// CHECK-NOT:       %image
// CHECK:           memref.load %rows[%p,
