// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-vectorize{axis=d0 lanes=8}' | filecheck %s

func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = roi.neg %x : tensor<?xf32>
  func.return %y : tensor<?xf32>
}

// CHECK:      scf.for %d0
// CHECK:        %[[X:.*]] = simd.load %x at(%{{[0-9]+}}) {steps = array<i64: 1>} : vector<8xf32>
// CHECK-NEXT:   arith.negf %[[X]] : vector<8xf32>
// CHECK:      scf.if
// CHECK:        simd.load %x at(%{{[0-9]+}}) mask(%[[MASK:[0-9]+]])
// CHECK:        simd.store {{.*}} mask(%[[MASK]])
