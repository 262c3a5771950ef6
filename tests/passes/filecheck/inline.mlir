// RUN: roicomp opt %s -p 'roi-to-taps,roi-fuse,roi-inline{label=neg}' | filecheck %s

func.func @main(%x: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>) {
  %y = roi.neg %x : tensor<?xf32>
  %a = roi.sqrt %y : tensor<?xf32>
  %b = roi.mul %y, %y : tensor<?xf32>
  func.return %a, %b : tensor<?xf32>, tensor<?xf32>
}

// CHECK:      %[[FIRST:.*]] = arith.negf
// CHECK-NEXT: math.sqrt %[[FIRST]]
// CHECK:      %[[SECOND:.*]] = arith.negf
// CHECK-NEXT: arith.mulf %[[SECOND]], %[[SECOND]]
