class NestedTensor: pass
