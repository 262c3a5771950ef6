builtin.module {
  func.func @main(%x: tensor<?x6x?x?xf32>, %b: tensor<?x5xf32>) -> (tensor<?xf64>, tensor<?x6x?x?xf32>, tensor<?x5xf32>) {
    %0 = roi.dim %x {axis = 0 : i64} : index
    %1 = roi.dim %x {axis = 2 : i64} : index
    %2 = roi.dim %x {axis = 3 : i64} : index
    %3 = roi.dim %b {axis = 0 : i64} : index
    %4 = arith.constant 3 : index
    %5 = arith.muli %0, %4 : index
    %6 = arith.constant 1 : index
    %7 = arith.minsi %6, %3 : index
    %8 = arith.subi %3, %7 : index
    %9 = arith.constant 0 : index
    %10 = arith.maxsi %8, %9 : index
    %11 = arith.constant 6 : index
    %12 = arith.constant 5 : index
    %13 = roi.max %x {axes = array<i64: 2, 3>} : tensor<?x6xf32>
    %14 = roi.transpose %13 {axes = array<i64: 1, 0>} : tensor<6x?xf32>
    %15 = roi.slice %14 start(%12) size(%4) {axis = 0 : i64, step = -2 : i64} : tensor<3x?xf32>
    %16 = roi.reshape %15 sizes(%5) : tensor<?xf32>
    %17 = roi.mean %x {axes = array<i64: 0, 2, 3>} : tensor<6xf32>
    %18 = roi.slice %b start(%7) size(%10) {axis = 0 : i64, step = 1 : i64} : tensor<?x5xf32>
    %19 = roi.cast %18 : tensor<?x5xf64>
    %20 = roi.sum %19 {axes = array<i64: 0>} : tensor<5xf64>
    %21 = roi.cast %16 : tensor<?xf64>
    %22 = roi.cast %17 : tensor<6xf64>
    %23 = roi.concatenate %21, %22, %20 {axis = 0 : i64} : tensor<?xf64>
    %24 = roi.slice %23 start(%9) size(%5) {axis = 0 : i64, step = 1 : i64} : tensor<?xf64>
    %25 = arith.addi %9, %5 : index
    %26 = roi.slice %23 start(%25) size(%11) {axis = 0 : i64, step = 1 : i64} : tensor<6xf64>
    %27 = arith.addi %25, %11 : index
    %28 = roi.slice %23 start(%27) size(%12) {axis = 0 : i64, step = 1 : i64} : tensor<5xf64>
    %29 = roi.cast %26 : tensor<6xf32>
    %30 = roi.cast %24 : tensor<?xf32>
    %31 = roi.reshape %28 : tensor<1x5xf64>
    %32 = roi.broadcast %31 sizes(%10) : tensor<?x5xf64>
    %33 = roi.cast %32 : tensor<?x5xf32>
    %34 = roi.unslice %33 start(%7) size(%3) {axis = 0 : i64, step = 1 : i64} : tensor<?x5xf32>
    %35 = arith.muli %0, %1 : index
    %36 = arith.muli %35, %2 : index
    %37 = roi.full %36 : tensor<1xf32>
    %38 = roi.div %29, %37 : tensor<6xf32>
    %39 = roi.reshape %38 : tensor<1x6x1x1xf32>
    %40 = roi.broadcast %39 sizes(%0, %1, %2) : tensor<?x6x?x?xf32>
    %41 = roi.reshape %30 sizes(%0) : tensor<3x?xf32>
    %42 = roi.unslice %41 start(%12) size(%11) {axis = 0 : i64, step = -2 : i64} : tensor<6x?xf32>
    %43 = roi.transpose %42 {axes = array<i64: 1, 0>} : tensor<?x6xf32>
    %44 = roi.reshape %43 sizes(%0) : tensor<?x6x1x1xf32>
    %45 = roi.first_max %x {axes = array<i64: 2, 3>} : tensor<?x6x?x?xf32>
    %46 = arith.constant 0.000000e+00 : f64
    %47 = roi.full %46 : tensor<1x1x1x1xf32>
    %48 = roi.select %45, %47, %44, %47 {predicate = "gt"} : tensor<?x6x?x?xf32>
    %49 = roi.add %40, %48 : tensor<?x6x?x?xf32>
    func.return %23, %49, %34 : tensor<?xf64>, tensor<?x6x?x?xf32>, tensor<?x5xf32>
  }
}
