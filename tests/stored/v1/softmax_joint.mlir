builtin.module {
  func.func @main(%x: tensor<?x6x?x?xf32>, %b: tensor<?x5xf32>) -> (tensor<?x6x?x?xf32>, tensor<?x6x?x?xf32>, tensor<?x5xf32>) {
    %0 = roi.dim %b {axis = 0 : i64} : index
    %1 = arith.constant 0 : index
    %2 = arith.constant 1 : index
    %3 = roi.slice %b start(%1) size(%2) {axis = 0 : i64, step = 1 : i64} : tensor<1x5xf32>
    %4 = arith.constant 3 : index
    %5 = roi.slice %3 start(%4) size(%2) {axis = 1 : i64, step = 1 : i64} : tensor<1x1xf32>
    %6 = roi.reshape %5 : tensor<f32>
    %7 = roi.reshape %6 : tensor<1xf32>
    %8 = roi.broadcast %7 : tensor<6xf32>
    %9 = roi.spatial_softmax %x temperature(%8) {joint = true} : tensor<?x6x?x?xf32>
    %10 = roi.spatial_softmax %x temperature(%8) cotangent(%9) {joint = true, wrt = "input"} : tensor<?x6x?x?xf32>
    %11 = roi.spatial_softmax %x temperature(%8) cotangent(%9) {joint = true, wrt = "temperature"} : tensor<6xf32>
    %12 = roi.sum %11 {axes = array<i64: 0>} : tensor<f32>
    %13 = roi.reshape %12 : tensor<1xf32>
    %14 = roi.reshape %13 : tensor<f32>
    %15 = roi.reshape %14 : tensor<1x1xf32>
    %16 = arith.constant 5 : index
    %17 = roi.unslice %15 start(%4) size(%16) {axis = 1 : i64, step = 1 : i64} : tensor<1x5xf32>
    %18 = roi.unslice %17 start(%1) size(%0) {axis = 0 : i64, step = 1 : i64} : tensor<?x5xf32>
    func.return %9, %10, %18 : tensor<?x6x?x?xf32>, tensor<?x6x?x?xf32>, tensor<?x5xf32>
  }
}
