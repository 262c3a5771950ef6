// RUN: roicomp opt %s -p 'roi-to-taps,roi-collapse' | filecheck %s

func.func @main(%x: tensor<5x7xf32>) -> tensor<5x7xf32> {
  %y = roi.neg %x : tensor<5x7xf32>
  func.return %y : tensor<5x7xf32>
}

// CHECK: taps.reshape %x {{.*}} : tensor<1x35xf32>
// CHECK: taps.map {{.*}} : tensor<1x35xf32>
// CHECK: taps.reshape {{.*}} : tensor<5x7xf32>
