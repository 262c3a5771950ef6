builtin.module {
  func.func @main(%x: tensor<?x6x?x?xf32>, %b: tensor<?x5xf32>) -> (tensor<?x6x2x3xf32>, tensor<?x6x?x?xf32>, tensor<?x5xf32>) {
    %0 = roi.dim %x {axis = 2 : i64} : index
    %1 = roi.dim %x {axis = 3 : i64} : index
    %2 = roi.dim %b {axis = 0 : i64} : index
    %3 = arith.constant 1 : index
    %4 = arith.addi %0, %3 : index
    %5 = arith.constant 0 : index
    %6 = arith.maxsi %4, %5 : index
    %7 = arith.constant 2 : index
    %8 = arith.divsi %6, %7 : index
    %9 = arith.addi %1, %3 : index
    %10 = arith.maxsi %9, %5 : index
    %11 = arith.divsi %10, %7 : index
    %12 = roi.slice %x start(%5) size(%8) {axis = 2 : i64, step = 2 : i64} : tensor<?x6x?x?xf32>
    %13 = roi.slice %12 start(%5) size(%11) {axis = 3 : i64, step = 2 : i64} : tensor<?x6x?x?xf32>
    %14 = arith.constant 5.000000e-01 : f64
    %15 = roi.full %14 : tensor<f64>
    %16 = arith.constant 2.500000e-01 : f64
    %17 = roi.full %16 : tensor<f64>
    %18 = roi.slice %b start(%5) size(%3) {axis = 1 : i64, step = 1 : i64} : tensor<?x1xf32>
    %19 = roi.reshape %18 sizes(%2) : tensor<?xf32>
    %20 = arith.constant 4 : index
    %21 = roi.slice %b start(%3) size(%20) {axis = 1 : i64, step = 1 : i64} : tensor<?x4xf32>
    %22 = roi.multiscale_align %x, %13 boxes(%21) batch(%19) scalars(%15, %17) {size = array<i64: 2, 3>, padded = false, ratio = 2 : i64, aligned = false, canonical_scale = 8.000000e+00 : f64, canonical_level = 1 : i64} : tensor<?x6x2x3xf32>
    %23, %24 = roi.multiscale_align %x, %13 boxes(%21) batch(%19) scalars(%15, %17) cotangent(%22) {size = array<i64: 2, 3>, padded = false, ratio = 2 : i64, aligned = false, canonical_scale = 8.000000e+00 : f64, canonical_level = 1 : i64, wrt = "maps"} : tensor<?x6x?x?xf32>, tensor<?x6x?x?xf32>
    %25 = roi.multiscale_align %x, %13 boxes(%21) batch(%19) scalars(%15, %17) cotangent(%22) {size = array<i64: 2, 3>, padded = false, ratio = 2 : i64, aligned = false, canonical_scale = 8.000000e+00 : f64, canonical_level = 1 : i64, wrt = "boxes"} : tensor<?x4xf32>
    %26 = arith.constant 5 : index
    %27 = roi.unslice %25 start(%3) size(%26) {axis = 1 : i64, step = 1 : i64} : tensor<?x5xf32>
    %28 = roi.unslice %24 start(%5) size(%1) {axis = 3 : i64, step = 2 : i64} : tensor<?x6x?x?xf32>
    %29 = roi.unslice %28 start(%5) size(%0) {axis = 2 : i64, step = 2 : i64} : tensor<?x6x?x?xf32>
    %30 = roi.add %23, %29 : tensor<?x6x?x?xf32>
    func.return %22, %30, %27 : tensor<?x6x2x3xf32>, tensor<?x6x?x?xf32>, tensor<?x5xf32>
  }
}
