// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-vectorize{axis=q lanes=8},roi-coalesce' | filecheck %s

func.func @main(%x: tensor<?x1x?x?xf32>, %grid: tensor<?x?x?x2xf32>) -> tensor<?x1x?x?xf32> {
  %y = roi.grid_sample %x params(%grid) {mode = "bilinear", padding_mode = "zeros", align_corners = false} : tensor<?x1x?x?xf32>
  func.return %y : tensor<?x1x?x?xf32>
}

// CHECK:      scf.if
// CHECK:        simd.load_runs %image {{.*}} : vector<8xf32>, vector<8xf32>
// CHECK:        simd.load_runs %image
// CHECK-NOT:    simd.load_runs
// CHECK:      } else {
// CHECK:        simd.load %image
