// RUN: roicomp opt %s -p 'roi-to-taps,roi-relayout{label=grid_sample}' | filecheck %s

func.func @main(%x: tensor<?x32x?x?xf32>, %grid: tensor<?x?x?x2xf32>) -> tensor<?x32x?x?xf32> {
  %y = roi.grid_sample %x params(%grid) {mode = "bilinear", padding_mode = "zeros", align_corners = false} : tensor<?x32x?x?xf32>
  func.return %y : tensor<?x32x?x?xf32>
}

// CHECK: %[[COPY:.*]] = taps.map {{.*}} : tensor<?x32x?x?xf32, "channels_last">
// CHECK:   taps.read %x
// CHECK: taps.gather %[[COPY]]
