// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-tile{axis=q size=8},roi-interchange{axes=r,p,q_o,q_i,c},roi-precompute{axes=q_i}' | filecheck %s

func.func @main(%x: tensor<?x32x?x?xf32>, %grid: tensor<?x?x?x2xf32>) -> tensor<?x32x?x?xf32> {
  %y = roi.grid_sample %x params(%grid) {mode = "bilinear", padding_mode = "zeros", align_corners = false} : tensor<?x32x?x?xf32>
  func.return %y : tensor<?x32x?x?xf32>
}

// CHECK:     scf.for %q_i_taps
// CHECK:       math.floor
// CHECK:       memref.store %{{.*}}, %table
// CHECK:     scf.for %q_i =
// CHECK-NOT:   math.floor
// CHECK:       memref.load %table
// CHECK-NOT:   math.floor
// CHECK:       scf.for %c
// CHECK:         arith.andi
