// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-tile{axis=c size=8},roi-interchange{axes=r,c_o,p,q,c_i},roi-pack{buffers=bins at=c_o}' | filecheck %s

func.func @main(%x: tensor<?x32x?x?xf32>, %boxes: tensor<?x4xf32>, %batch: tensor<?xi32>, %scale: tensor<f32>) -> tensor<?x32x2x3xf32> {
  %y = roi.align %x boxes(%boxes) batch(%batch) scalars(%scale) {size = array<i64: 2, 3>, padded = false, ratio = 2, aligned = true, mode = "avg"} : tensor<?x32x2x3xf32>
  func.return %y : tensor<?x32x2x3xf32>
}

// CHECK: scf.for %c_o
// CHECK:   %tile = simd.alloc {{.*}} {order = array<i64: 0, 2, 3, 1>, stages = "bins"} : memref<1x8x2x3xf32
// CHECK:   scf.for %c_i
// CHECK:     memref.store %{{.*}}, %tile[%{{.*}}, %c_i, %p, %q]
// CHECK:   } {axis = "p"
// CHECK-NEXT: simd.copy
