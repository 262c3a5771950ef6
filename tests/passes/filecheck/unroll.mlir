// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-unroll{axes=d1}' | filecheck %s

func.func @main(%x: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %y = roi.neg %x : tensor<?x3xf32>
  func.return %y : tensor<?x3xf32>
}

// CHECK:         scf.for %d0
// CHECK-NOT:       scf.for
// CHECK-COUNT-3:   arith.negf
// CHECK-NOT:       arith.negf
