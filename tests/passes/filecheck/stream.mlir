// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-vectorize{axis=d0 lanes=8},roi-stream{megabytes=1}' | filecheck %s

func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = roi.neg %x : tensor<?xf32>
  func.return %y : tensor<?xf32>
}

// CHECK:      %[[BITS:.*]] = arith.constant 8388608 : index
// CHECK:      %[[LARGE:.*]] = simd.compare %{{.*}}, %[[BITS]] {predicate = "gt"}
// CHECK:      %[[WORTH:.*]] = arith.andi %[[LARGE]]
// CHECK:      scf.if %[[WORTH]]
// CHECK-NEXT:   simd.store {{.*}} {stream, steps = array<i64: 1>}
// CHECK-NEXT: } else {
// CHECK-NEXT:   simd.store {{.*}} {steps = array<i64: 1>}
