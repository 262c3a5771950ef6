// RUN: roicomp opt %s -p 'roi-to-taps,roi-fuse' | filecheck %s

func.func @main(%x: tensor<?x32x?x?xf32>, %boxes: tensor<?x4xf32>, %batch: tensor<?xi32>, %scale: tensor<f32>) -> tensor<?x32x2x3xf16> {
  %y = roi.align %x boxes(%boxes) batch(%batch) scalars(%scale) {size = array<i64: 2, 3>, padded = false, ratio = 2, aligned = true, mode = "avg"} : tensor<?x32x2x3xf32>
  %z = roi.neg %y : tensor<?x32x2x3xf32>
  %half = roi.cast %z : tensor<?x32x2x3xf16>
  func.return %half : tensor<?x32x2x3xf16>
}

// CHECK:      %[[BIN:.*]] = taps.gather %x
// CHECK-NEXT: %[[NEGATED:.*]] = arith.negf %[[BIN]]
// CHECK-NEXT: %[[HALF:.*]] = simd.cast %[[NEGATED]] : f16
// CHECK-NEXT: taps.yield %[[HALF]]
// CHECK-NOT:  taps.map
