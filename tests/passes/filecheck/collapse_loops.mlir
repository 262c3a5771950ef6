// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-collapse-loops{outer=p inner=q}' | filecheck %s

func.func @main(%x: tensor<?x1x?x?xf32>, %grid: tensor<?x?x?x2xf32>) -> tensor<?x1x?x?xf32> {
  %y = roi.grid_sample %x params(%grid) {mode = "bilinear", padding_mode = "zeros", align_corners = false} : tensor<?x1x?x?xf32>
  func.return %y : tensor<?x1x?x?xf32>
}

// CHECK:     %[[FLAT:.*]] = simd.reshape %grid {{.*}} : memref<?x1x?x2xf32
// CHECK-NOT: scf.for %p
// CHECK:     scf.for %q
// CHECK-NOT:   arith.divsi
// CHECK:       memref.load %[[FLAT]][%r, %{{.*}}, %q,
