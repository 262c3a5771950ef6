builtin.module {
  func.func @main(%input: tensor<?x6x?x?xf16>) -> tensor<?x6x2xf16> {
    %0 = arith.constant 1.000000e+00 : f64
    %1 = roi.full %0 : tensor<6xf32>
    %2 = roi.soft_argmax %input temperature(%1) {joint = false, softmax = true, normalized = true, order = "xy"} : tensor<?x6x2xf16>
    func.return %2 : tensor<?x6x2xf16>
  }
}
