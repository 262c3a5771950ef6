builtin.module {
  func.func @main(%x: tensor<?x6x?x?xf32>, %b: tensor<?x5xf32>) -> (tensor<?x6x?x?xf32>, tensor<?x6x?x?xf32>, tensor<?x5xf32>) {
    %0 = roi.dim %b {axis = 0 : i64} : index
    %1 = roi.neg %x : tensor<?x6x?x?xf32>
    %2 = roi.sigmoid %1 : tensor<?x6x?x?xf32>
    %3 = roi.exp %x : tensor<?x6x?x?xf32>
    %4 = roi.mul %2, %3 : tensor<?x6x?x?xf32>
    %5 = roi.relu %x : tensor<?x6x?x?xf32>
    %6 = arith.constant 1.000000e+00 : f64
    %7 = roi.full %6 : tensor<1x1x1x1xf32>
    %8 = roi.add %5, %7 : tensor<?x6x?x?xf32>
    %9 = roi.sqrt %8 : tensor<?x6x?x?xf32>
    %10 = roi.sub %4, %9 : tensor<?x6x?x?xf32>
    %11 = arith.constant 0 : index
    %12 = arith.constant 1 : index
    %13 = roi.slice %b start(%11) size(%12) {axis = 0 : i64, step = 1 : i64} : tensor<1x5xf32>
    %14 = arith.constant 3 : index
    %15 = roi.slice %13 start(%14) size(%12) {axis = 1 : i64, step = 1 : i64} : tensor<1x1xf32>
    %16 = roi.reshape %15 : tensor<f32>
    %17 = roi.reshape %16 : tensor<1x1x1x1xf32>
    %18 = roi.div %x, %17 : tensor<?x6x?x?xf32>
    %19 = arith.constant 5.000000e-01 : f64
    %20 = roi.full %19 : tensor<1x1x1x1xf32>
    %21 = roi.minimum %18, %20 : tensor<?x6x?x?xf32>
    %22 = roi.maximum %10, %21 : tensor<?x6x?x?xf32>
    %23 = arith.constant 0.000000e+00 : f64
    %24 = roi.full %23 : tensor<1x1x1x1xf32>
    %25 = roi.select %21, %10, %22, %24 {predicate = "gt"} : tensor<?x6x?x?xf32>
    %26 = roi.select %21, %10, %24, %22 {predicate = "gt"} : tensor<?x6x?x?xf32>
    %27 = roi.select %18, %20, %24, %25 {predicate = "gt"} : tensor<?x6x?x?xf32>
    %28 = roi.div %27, %17 : tensor<?x6x?x?xf32>
    %29 = roi.mul %28, %18 : tensor<?x6x?x?xf32>
    %30 = roi.neg %29 : tensor<?x6x?x?xf32>
    %31 = roi.sum %30 {axes = array<i64: 0, 1, 2, 3>} : tensor<f32>
    %32 = roi.reshape %31 : tensor<1x1x1x1xf32>
    %33 = roi.reshape %32 : tensor<f32>
    %34 = roi.reshape %33 : tensor<1x1xf32>
    %35 = arith.constant 5 : index
    %36 = roi.unslice %34 start(%14) size(%35) {axis = 1 : i64, step = 1 : i64} : tensor<1x5xf32>
    %37 = roi.unslice %36 start(%11) size(%0) {axis = 0 : i64, step = 1 : i64} : tensor<?x5xf32>
    %38 = roi.neg %26 : tensor<?x6x?x?xf32>
    %39 = arith.constant 2.000000e+00 : f64
    %40 = roi.full %39 : tensor<1x1x1x1xf32>
    %41 = roi.mul %9, %40 : tensor<?x6x?x?xf32>
    %42 = roi.div %38, %41 : tensor<?x6x?x?xf32>
    %43 = roi.select %x, %24, %42, %24 {predicate = "gt"} : tensor<?x6x?x?xf32>
    %44 = roi.add %28, %43 : tensor<?x6x?x?xf32>
    %45 = roi.mul %26, %3 : tensor<?x6x?x?xf32>
    %46 = roi.mul %26, %2 : tensor<?x6x?x?xf32>
    %47 = roi.mul %46, %3 : tensor<?x6x?x?xf32>
    %48 = roi.add %44, %47 : tensor<?x6x?x?xf32>
    %49 = roi.sub %7, %2 : tensor<?x6x?x?xf32>
    %50 = roi.mul %2, %49 : tensor<?x6x?x?xf32>
    %51 = roi.mul %45, %50 : tensor<?x6x?x?xf32>
    %52 = roi.neg %51 : tensor<?x6x?x?xf32>
    %53 = roi.add %48, %52 : tensor<?x6x?x?xf32>
    func.return %22, %53, %37 : tensor<?x6x?x?xf32>, tensor<?x6x?x?xf32>, tensor<?x5xf32>
  }
}
