builtin.module {
  func.func @main(%x: tensor<?x6x?x?xf32>, %b: tensor<?x5xf32>) -> (tensor<?x6x2x3xf32>, tensor<?x6x?x?xf32>, tensor<?x5xf32>) {
    %0 = roi.dim %b {axis = 0 : i64} : index
    %1 = arith.constant 1 : index
    %2 = roi.slice %b start(%1) size(%1) {axis = 1 : i64, step = 1 : i64} : tensor<?x1xf32>
    %3 = roi.concatenate %b, %2 {axis = 1 : i64} : tensor<?x6xf32>
    %4 = arith.constant 5.000000e-01 : f64
    %5 = roi.full %4 : tensor<f64>
    %6 = arith.constant 0 : index
    %7 = roi.slice %3 start(%6) size(%1) {axis = 1 : i64, step = 1 : i64} : tensor<?x1xf32>
    %8 = roi.reshape %7 sizes(%0) : tensor<?xf32>
    %9 = arith.constant 5 : index
    %10 = roi.slice %3 start(%1) size(%9) {axis = 1 : i64, step = 1 : i64} : tensor<?x5xf32>
    %11 = roi.align_rotated %x boxes(%10) batch(%8) scalars(%5) {size = array<i64: 2, 3>, padded = false, ratio = 0 : i64, aligned = true, clockwise = false} : tensor<?x6x2x3xf32>
    %12 = roi.align_rotated %x boxes(%10) batch(%8) scalars(%5) cotangent(%11) {size = array<i64: 2, 3>, padded = false, ratio = 0 : i64, aligned = true, clockwise = false, wrt = "maps"} : tensor<?x6x?x?xf32>
    %13 = roi.align_rotated %x boxes(%10) batch(%8) scalars(%5) cotangent(%11) {size = array<i64: 2, 3>, padded = false, ratio = 0 : i64, aligned = true, clockwise = false, wrt = "boxes"} : tensor<?x5xf32>
    %14 = arith.constant 6 : index
    %15 = roi.unslice %13 start(%1) size(%14) {axis = 1 : i64, step = 1 : i64} : tensor<?x6xf32>
    %16 = roi.slice %15 start(%6) size(%9) {axis = 1 : i64, step = 1 : i64} : tensor<?x5xf32>
    %17 = roi.slice %15 start(%9) size(%1) {axis = 1 : i64, step = 1 : i64} : tensor<?x1xf32>
    %18 = roi.unslice %17 start(%1) size(%9) {axis = 1 : i64, step = 1 : i64} : tensor<?x5xf32>
    %19 = roi.add %16, %18 : tensor<?x5xf32>
    func.return %11, %12, %19 : tensor<?x6x2x3xf32>, tensor<?x6x?x?xf32>, tensor<?x5xf32>
  }
}
