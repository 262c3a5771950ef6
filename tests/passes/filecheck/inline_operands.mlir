// RUN: roicomp opt %s -p 'roi-to-taps,roi-fuse,roi-inline-operands' | filecheck %s

func.func @main(%x: tensor<?x32x?x?xf32>, %squares: tensor<?x?x?x2xf32>) -> tensor<?x32x?x?xf32> {
  %grid = roi.sqrt %squares : tensor<?x?x?x2xf32>
  %y = roi.grid_sample %x params(%grid) {mode = "bilinear", padding_mode = "zeros", align_corners = false} : tensor<?x32x?x?xf32>
  func.return %y : tensor<?x32x?x?xf32>
}

// CHECK-NOT: math.sqrt
// CHECK:     = taps.plan
// CHECK:       taps.read %squares
// CHECK-NEXT:  math.sqrt
// CHECK:       taps.sample
