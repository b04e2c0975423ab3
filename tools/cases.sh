# For the scripts that run tools/operator_cases.py on another system: what it needs installed, and a pattern
# for a few cases that reach every kernel module.
requirements=$(grep '^dependencies' pyproject.toml | grep -oE '(llvmlite|numpy|ml_dtypes)[^"]*')

few=every_kernel
for case in {cast,sum,embedding,embedding_grad,index_put,segment_sum,matmul,vecdot,var,cumsum,softmax}-bfloat16 \
    {,segment_}sum-float64 cast-float16 sum-float8_e4m3fn matmul-float32 exp-float32; do
    few+=" or test_hard_data[$case]"
done
