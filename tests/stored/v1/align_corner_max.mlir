builtin.module {
  func.func @main(%x: tensor<?x6x?x?xf32>, %b: tensor<?x5xf32>) -> (tensor<?x6x2x3xf32>, tensor<?x6x?x?xf32>) {
    %0 = roi.dim %b {axis = 0 : i64} : index
    %1 = arith.constant 5.000000e-01 : f64
    %2 = roi.full %1 : tensor<f64>
    %3 = arith.constant 0 : index
    %4 = arith.constant 1 : index
    %5 = roi.slice %b start(%3) size(%4) {axis = 1 : i64, step = 1 : i64} : tensor<?x1xf32>
    %6 = roi.reshape %5 sizes(%0) : tensor<?xf32>
    %7 = arith.constant 4 : index
    %8 = roi.slice %b start(%4) size(%7) {axis = 1 : i64, step = 1 : i64} : tensor<?x4xf32>
    %9 = roi.align %x boxes(%8) batch(%6) scalars(%2) {size = array<i64: 2, 3>, padded = false, ratio = 2 : i64, aligned = false, mode = "corner_max"} : tensor<?x6x2x3xf32>
    %10 = roi.align %x boxes(%8) batch(%6) scalars(%2) cotangent(%9) {size = array<i64: 2, 3>, padded = false, ratio = 2 : i64, aligned = false, mode = "corner_max", wrt = "maps"} : tensor<?x6x?x?xf32>
    func.return %9, %10 : tensor<?x6x2x3xf32>, tensor<?x6x?x?xf32>
  }
}
