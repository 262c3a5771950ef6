// RUN: roicomp opt %s -p 'roi-to-taps,roi-to-loops,roi-prefetch-image{at=r over=p}' | filecheck %s

func.func @main(%x: tensor<?x1x?x?xf32>, %grid: tensor<?x?x?x2xf32>) -> tensor<?x1x?x?xf32> {
  %y = roi.grid_sample %x params(%grid) {mode = "bilinear", padding_mode = "zeros", align_corners = false} : tensor<?x1x?x?xf32>
  func.return %y : tensor<?x1x?x?xf32>
}

// CHECK:     scf.for %r
// CHECK:       scf.for %p
// CHECK:         scf.for %line
// CHECK:           simd.prefetch %image
// CHECK:         scf.for %q
