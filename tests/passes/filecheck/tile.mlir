// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-tile{axis=d0 size=4}' | filecheck %s

func.func @main(%x: tensor<10xf32>) -> tensor<10xf32> {
  %y = roi.neg %x : tensor<10xf32>
  func.return %y : tensor<10xf32>
}

// CHECK:      %[[TILES:.*]] = arith.constant 3 : index
// CHECK:      scf.for %d0_o = %{{.*}} to %[[TILES]]
// CHECK:        %[[LENGTH:.*]] = arith.minsi
// CHECK-NEXT:   scf.for %d0_i = %{{.*}} to %[[LENGTH]]
// CHECK:        } {axis = "d0_i", kind = "parallel"}
// CHECK-NEXT: } {axis = "d0_o", kind = "parallel"}
