// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-parallelize{axes=d0,d1}' | filecheck %s

func.func @main(%x: tensor<3x5x7xf32>) -> tensor<3x5x7xf32> {
  %y = roi.neg %x : tensor<3x5x7xf32>
  func.return %y : tensor<3x5x7xf32>
}

// CHECK:      %[[TASKS:.*]] = arith.constant 15 : index
// CHECK:      simd.parallel %[[TASKS]] {axis = "d0*d1"}
// CHECK-NEXT: ^bb0(%task: index)
// CHECK-NEXT:   %[[D0:.*]] = arith.divsi %task
// CHECK:        scf.for %d2
// CHECK-NEXT:     memref.load %x[%[[D0]], %{{.*}}, %d2]
