// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-own-rows{at=p}' | filecheck %s

func.func @main(%x: tensor<?x1x?x?xf32>, %grid: tensor<?x?x?x2xf32>, %g: tensor<?x1x?x?xf32>) -> tensor<?x1x?x?xf32> {
  %y = roi.grid_sample %x params(%grid) cotangent(%g) {wrt = "maps", mode = "bilinear", padding_mode = "zeros", align_corners = false} : tensor<?x1x?x?xf32>
  func.return %y : tensor<?x1x?x?xf32>
}

// CHECK: simd.thread_count
// CHECK: scf.for %band
// CHECK:   scf.for %p
// CHECK:     scf.for %q_test
// CHECK:     scf.if
// CHECK:       scf.for %q
// CHECK:         simd.within
