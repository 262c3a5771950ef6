builtin.module {
  func.func @main(%x: tensor<?x6x?x?xf32>, %b: tensor<?x5xf32>) -> (tensor<?x6x2x3xf32>, tensor<?x6x?x?xf32>, tensor<?x5xf32>) {
    %0 = roi.dim %b {axis = 0 : i64} : index
    %1 = arith.constant 2.000000e+00 : f64
    %2 = roi.full %1 : tensor<1x1x1x1xf32>
    %3 = roi.mul %x, %2 : tensor<?x6x?x?xf32>
    %4 = arith.constant 0 : index
    %5 = arith.constant 1 : index
    %6 = roi.slice %b start(%4) size(%5) {axis = 1 : i64, step = 1 : i64} : tensor<?x1xf32>
    %7 = roi.reshape %6 sizes(%0) : tensor<?xf32>
    %8 = arith.constant 1.000000e+00 : f64
    %9 = roi.full %8 : tensor<f64>
    %10 = arith.constant 5.000000e-01 : f64
    %11 = roi.full %10 : tensor<f64>
    %12 = arith.constant 4 : index
    %13 = roi.slice %b start(%5) size(%12) {axis = 1 : i64, step = 1 : i64} : tensor<?x4xf32>
    %14 = roi.multiscale_align %x, %3 boxes(%13) batch(%7) scalars(%9, %11) levels(%7) {size = array<i64: 2, 3>, padded = false, ratio = 0 : i64, aligned = false, canonical_scale = 2.240000e+02 : f64, canonical_level = 4 : i64} : tensor<?x6x2x3xf32>
    %15, %16 = roi.multiscale_align %x, %3 boxes(%13) batch(%7) scalars(%9, %11) levels(%7) cotangent(%14) {size = array<i64: 2, 3>, padded = false, ratio = 0 : i64, aligned = false, canonical_scale = 2.240000e+02 : f64, canonical_level = 4 : i64, wrt = "maps"} : tensor<?x6x?x?xf32>, tensor<?x6x?x?xf32>
    %17 = roi.multiscale_align %x, %3 boxes(%13) batch(%7) scalars(%9, %11) levels(%7) cotangent(%14) {size = array<i64: 2, 3>, padded = false, ratio = 0 : i64, aligned = false, canonical_scale = 2.240000e+02 : f64, canonical_level = 4 : i64, wrt = "boxes"} : tensor<?x4xf32>
    %18 = arith.constant 5 : index
    %19 = roi.unslice %17 start(%5) size(%18) {axis = 1 : i64, step = 1 : i64} : tensor<?x5xf32>
    %20 = roi.mul %16, %2 : tensor<?x6x?x?xf32>
    %21 = roi.add %15, %20 : tensor<?x6x?x?xf32>
    func.return %14, %21, %19 : tensor<?x6x2x3xf32>, tensor<?x6x?x?xf32>, tensor<?x5xf32>
  }
}
