// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-tile{axis=c size=8},roi-interchange{axes=c_o,r,p,q,c_i},roi-pack{buffers=bins at=r},roi-write-behind' | filecheck %s

func.func @main(%x: tensor<?x32x?x?xf32>, %boxes: tensor<?x4xf32>, %batch: tensor<?xi32>, %scale: tensor<f32>) -> tensor<?x32x2x3xf32> {
  %y = roi.align %x boxes(%boxes) batch(%batch) scalars(%scale) {size = array<i64: 2, 3>, padded = false, ratio = 2, aligned = true, mode = "avg"} : tensor<?x32x2x3xf32>
  func.return %y : tensor<?x32x2x3xf32>
}

// CHECK:      %last = simd.alloc
// CHECK:      scf.for %r
// CHECK:        scf.for %p
// CHECK:          scf.for %line
// CHECK:            simd.load %last
// CHECK:        simd.copy
// CHECK:      kind = "ordered"
