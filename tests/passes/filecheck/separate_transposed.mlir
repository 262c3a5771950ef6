// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-interchange{axes=p,c},roi-tile{axis=p size=8},roi-separate-transposed{at=p_o}' | filecheck %s

func.func @main(%x: tensor<?x2x?x?xf32, "channels_last">, %boxes: tensor<?x4xf32>, %batch: tensor<?xi32>, %scale: tensor<f32>) -> tensor<?x2x16x20xf32> {
  %y = roi.align %x boxes(%boxes) batch(%batch) scalars(%scale) {size = array<i64: 16, 20>, padded = false, ratio = 2, aligned = true, mode = "avg"} : tensor<?x2x16x20xf32>
  func.return %y : tensor<?x2x16x20xf32>
}

// CHECK:     scf.for %strip
// CHECK:       memref.store %{{.*}}, %strip{{.*}}[%row
// CHECK:       simd.copy %strip
// CHECK:     scf.for %lane
// CHECK:       memref.load %columns[%lane
// CHECK:       memref.load %columns[%lane
// CHECK:     scf.for %q
// CHECK-NOT:   scf.for %j
// CHECK:       memref.load %sums[
