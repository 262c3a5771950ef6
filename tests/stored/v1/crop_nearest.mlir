builtin.module {
  func.func @main(%x: tensor<?x6x?x?xf32>, %b: tensor<?x5xf32>) -> (tensor<?x6x2x3xf32>, tensor<?x6x?x?xf32>) {
    %0 = roi.dim %b {axis = 0 : i64} : index
    %1 = arith.constant 1 : index
    %2 = arith.constant 4 : index
    %3 = roi.slice %b start(%1) size(%2) {axis = 1 : i64, step = 1 : i64} : tensor<?x4xf32>
    %4 = arith.constant 2.000000e+01 : f64
    %5 = roi.full %4 : tensor<1x1xf32>
    %6 = roi.div %3, %5 : tensor<?x4xf32>
    %7 = arith.constant 0 : index
    %8 = roi.slice %b start(%7) size(%1) {axis = 1 : i64, step = 1 : i64} : tensor<?x1xf32>
    %9 = roi.reshape %8 sizes(%0) : tensor<?xf32>
    %10 = arith.constant 0.000000e+00 : f64
    %11 = roi.full %10 : tensor<f64>
    %12 = roi.crop_and_resize %x boxes(%6) batch(%9) scalars(%11) {size = array<i64: 2, 3>, padded = false, method = "nearest"} : tensor<?x6x2x3xf32>
    %13 = roi.crop_and_resize %x boxes(%6) batch(%9) scalars(%11) cotangent(%12) {size = array<i64: 2, 3>, padded = false, method = "nearest", wrt = "maps"} : tensor<?x6x?x?xf32>
    func.return %12, %13 : tensor<?x6x2x3xf32>, tensor<?x6x?x?xf32>
  }
}
