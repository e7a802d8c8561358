// p[0].z is a zero that no compiler can see. Fast math, which Metal always has on, may take any
// arithmetic on a constant infinity or NaN to be unreachable.
fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits | p[0].z);
}

// Drivers may assume that floats are finite, so these look at the bits.
fn is_nan_f32(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}

fn is_finite_f32(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u;
}

fn drop_bits(x: f32, count: u32) -> f32 {
    let bits = bitcast<u32>(x);
    let nearest = bits + (1u << (count - 1u)) - 1u + ((bits >> count) & 1u);
    return select(bitcast<f32>((nearest >> count) << count), x, is_nan_f32(x));
}

fn round_to_float16(x: f32) -> f32 {
    let subnormal = round(x * 16777216.0) * 5.9604644775390625e-8;
    let rounded = select(drop_bits(x, 13u), subnormal, abs(x) < 6.103515625e-5);
    let infinite = from_bits(0x7f800000u | (bitcast<u32>(x) & 0x80000000u));
    return select(rounded, infinite, is_finite_f32(x) & (abs(x) >= 65520.0));
}

// GPUs multiply by a reciprocal, so 6 / 3 need not be 2. One step of Newton's method mends that.
fn refined_div(a: f32, b: f32) -> f32 {
    let rough = a / b;
    let refined = fma(fma(-rough, b, a), 1.0 / b, rough);
    return select(rough, refined, is_finite_f32(refined) & (rough != 0.0));
}

fn refined_sqrt(x: f32) -> f32 {
    let rough = sqrt(x);
    let refined = fma(fma(-rough, rough, x), 0.5 / rough, rough);
    return select(select(rough, refined, is_finite_f32(refined)), nan_f32(), x < 0.0);
}

// A fraction in [1, 2) and a power of two.
fn split_f32(x: f32) -> vec2<f32> {
    let tiny = x < 1e-30;
    let bits = bitcast<u32>(select(x, x * 4294967296.0, tiny));
    let exponent = f32(bits >> 23u) - select(127.0, 159.0, tiny);
    return vec2(bitcast<f32>((bits & 0x7fffffu) | 0x3f800000u), exponent);
}

fn round_f32(x: f32) -> f32 {
    return round(x);
}

fn exp_f32(x: f32) -> f32 {
    return select(exp(x), x, is_nan_f32(x));
}

// The polynomials here and in erf are least-squares fits at Chebyshev points, good to 1e-8.
fn tanh_f32(x: f32) -> f32 {
    let u = x * x;
    let near = x + x * u * (-0.33333284 + u * (0.133317049 + u * (-0.0537699292
        + u * (0.0207574875 + u * -0.00585643126))));
    let far = 1.0 - 2.0 / (exp(2.0 * min(abs(x), 20.0)) + 1.0);
    return select(select(sign(x) * far, near, abs(x) < 0.6), x, is_nan_f32(x));
}

fn erf_f32(x: f32) -> f32 {
    let u = x * x;
    let near = x * (1.12837917 + u * (-0.376126269 + u * (0.112835975 + u * (-0.0268543295
        + u * (0.00518931281 + u * (-0.000801885901 + u * 7.88250041e-05))))));
    let t = min(abs(x), 4.0);
    let far = 1.0 - exp(-0.00123303364 + t * (-1.12350543 + t * (-0.644008375 + t * (-0.0981185136
        + t * (0.0195157952 + t * (-0.00238797024 + t * 0.000131959664))))));
    return select(select(sign(x) * far, near, t < 1.0), x, is_nan_f32(x));
}

// What is left of x >= 0.785 after the nearest number of right angles, and that number modulo 4.
// Integer arithmetic keeps it exact at any size, whatever the driver does to floats.
fn reduce_angle_f32(x: f32) -> vec2<f32> {
    let bits = bitcast<u32>(x);
    let digits = (bits & 0x7fffffu) | 0x800000u;
    let position = (bits >> 23u) - 88u;
    // The 96 bits of 2/π that matter at this exponent. Indexing a table is slow to compile.
    var words = vec4(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u);
    words = select(words, vec4(words.yzw, 0xf534ddc0u), position >= 64u);
    words = select(words, vec4(words.yzw, 0xdb629599u), position >= 96u);
    words = select(words, vec4(words.yzw, 0x3c439041u), position >= 128u);
    words = select(words, vec4(words.yzw, 0xfe5163abu), position >= 160u);
    let shift = vec3(position % 32u);
    let factor = (words.xyz << shift) | ((words.yzw >> vec3(1u)) >> (vec3(31u) - shift));
    let edges = vec2(mul_wide(digits, factor.z).y, digits * factor.x);
    let turns = add64(mul_wide(digits, factor.y), edges);
    let quarters = (turns.y + 0x20000000u) >> 30u;
    let rest = f32_from_int64(vec2(turns.x, turns.y - (quarters << 30u)));
    return vec2(rest * 3.4061215800865545e-19, f32(quarters));
}
