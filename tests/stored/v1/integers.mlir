builtin.module {
  func.func @main(%x: tensor<?x6x?x?xui8, "channels_last">, %b: tensor<?x5xi64>) -> (tensor<?x6x2x3xf32>, tensor<?x6x?x?xi16, "channels_last">) {
    %0 = roi.dim %b {axis = 0 : i64} : index
    %1 = arith.constant 5.000000e-01 : f64
    %2 = roi.full %1 : tensor<f64>
    %3 = arith.constant 0 : index
    %4 = arith.constant 1 : index
    %5 = roi.slice %b start(%3) size(%4) {axis = 1 : i64, step = 1 : i64} : tensor<?x1xi64>
    %6 = roi.reshape %5 sizes(%0) : tensor<?xi64>
    %7 = arith.constant 4 : index
    %8 = roi.slice %b start(%4) size(%7) {axis = 1 : i64, step = 1 : i64} : tensor<?x4xi64>
    %9 = roi.align %x boxes(%8) batch(%6) scalars(%2) {size = array<i64: 2, 3>, padded = false, ratio = 0 : i64, aligned = false, mode = "avg"} : tensor<?x6x2x3xf32>
    %10 = roi.cast %x : tensor<?x6x?x?xf32, "channels_last">
    %11 = arith.constant 2.000000e+00 : f64
    %12 = roi.full %11 : tensor<1x1x1x1xf32>
    %13 = roi.mul %10, %12 : tensor<?x6x?x?xf32, "channels_last">
    %14 = roi.cast %13 : tensor<?x6x?x?xi16, "channels_last">
    func.return %9, %14 : tensor<?x6x2x3xf32>, tensor<?x6x?x?xi16, "channels_last">
  }
}
