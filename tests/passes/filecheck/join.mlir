// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-join{axes=d0}' | filecheck %s

func.func @main(%x: tensor<?x5xf32>) -> tensor<?xf32> {
  %y = roi.neg %x : tensor<?x5xf32>
  %z = roi.sum %y {axes = array<i64: 1>} : tensor<?xf32>
  func.return %z : tensor<?xf32>
}

// CHECK:      simd.nest {label = "sum"}
// CHECK:      scf.for
// CHECK-NEXT:   %[[ROW:.*]] = simd.alloc {{.*}} : memref<5xf32
// CHECK:        memref.store %{{.*}}, %[[ROW]]
// CHECK:        memref.load %[[ROW]]
// CHECK-NOT:  simd.nest
