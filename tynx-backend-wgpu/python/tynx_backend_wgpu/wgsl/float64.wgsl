// Adapters that have f64 offer arithmetic alone: no bit casts, and no transcendental functions.

fn is_nan_f64(x: f64) -> bool {
    return is_nan_f32(f32(x));
}

fn is_finite_f64(x: f64) -> bool {
    return !is_nan_f64(x) & (abs(x) <= 1.7976931348623157e308);
}

// 2 to the power of n, for |n| < 1024.
fn power_of_two(n: i32) -> f64 {
    var result = f64(1.0);
    var factor = select(f64(2.0), f64(0.5), n < 0);
    for (var rest = magnitude(n); rest != 0u; rest >>= 1u) {
        result = select(result, result * factor, (rest & 1u) != 0u);
        factor *= factor;
    }
    return result;
}

// x times 2 to the power of n, for |n| < 2046. The loop keeps the driver from joining the factors.
fn scale_f64(x: f64, n: i32) -> f64 {
    var result = x;
    for (var rest = n; rest != 0; rest -= clamp(rest, -1000, 1000)) {
        result *= power_of_two(clamp(rest, -1000, 1000));
    }
    return result;
}

fn f64_from_uint64(a: vec2<u32>) -> f64 {
    return f64(a.y) * 4294967296.0 + f64(a.x);
}

fn f64_from_int64(a: vec2<u32>) -> f64 {
    return f64(bitcast<i32>(a.y)) * 4294967296.0 + f64(a.x);
}

fn f64_from_bits(bits: vec2<u32>) -> f64 {
    let exponent = i32((bits.y >> 20u) & 0x7ffu);
    let fraction = vec2(bits.x, bits.y & 0xfffffu);
    let digits = f64_from_uint64(fraction | vec2(0u, u32(exponent != 0) << 20u));
    let edge = select(nan_f64(), infinity_f64(), all(fraction == vec2(0u)));
    let size = select(scale_f64(digits, max(exponent, 1) - 1075), edge, exponent == 0x7ff);
    return select(size, -size, is_negative64(bits));
}

// A fraction in [1, 2) and a power of two.
fn split_f64(x: f64) -> vec2<f64> {
    let tiny = x < 1e-200;
    var fraction = select(x, x * power_of_two(512), tiny);
    var exponent = select(0, -512, tiny);
    for (var step = 512; step > 0; step >>= 1u) {
        let up = power_of_two(step);
        if (fraction >= up) {
            fraction *= power_of_two(-step);
            exponent += step;
        } else if (fraction * up < 2.0) {
            fraction *= up;
            exponent -= step;
        }
    }
    return vec2(fraction, f64(exponent));
}

// Mesa 22's own rounds some halves to the odd neighbour.
fn round_f64(x: f64) -> f64 {
    let below = floor(abs(x));
    let rest = abs(x) - below;
    let odd = floor(below * 0.5) != below * 0.5;
    let size = select(below, below + 1.0, (rest > 0.5) | ((rest == 0.5) & odd));
    return select(x, select(size, -size, has_sign_f64(x)), is_finite_f64(x));
}

fn exp_f64(x: f64) -> f64 {
    let bounded = clamp(x, -760.0, 720.0);
    let n = floor(bounded * 1.4426950408889634 + 0.5);
    let rest = fma(n, -1.9082149292705877e-10, fma(n, -0.6931471803691238, bounded));
    var sum = f64(1.0);
    for (var k = 14; k > 0; k--) {
        sum = 1.0 + sum * rest / f64(k);
    }
    return select(scale_f64(sum, clamp(i32(n), -1100, 1100)), x, is_nan_f64(x));
}

fn tanh_f64(x: f64) -> f64 {
    let below = expm1_f64(-2.0 * abs(x));
    let size = -below / (2.0 + below);
    return select(size, -size, x < 0.0);
}

// A series of positive terms, so nothing cancels. Beyond 6, erf rounds to 1.
fn erf_f64(x: f64) -> f64 {
    var term = x;
    var sum = x;
    for (var n = 1; n < 130; n++) {
        term *= 2.0 * x * x / f64(2 * n + 1);
        sum += term;
    }
    let inside = 1.1283791670955126 * exp_f64(-x * x) * sum;
    let outside = select(f64(1.0), f64(-1.0), x < 0.0);
    return select(select(outside, inside, abs(x) < 6.0), x, is_nan_f64(x));
}

// 64 zero bits, then the bits of 2/π.
const TWO_OVER_PI = array(
    0u, 0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u,
    0xfe5163abu, 0xdebbc561u, 0xb7246e3au, 0x424dd2e0u, 0x06492eeau, 0x09d1921cu, 0xfe1deb1cu,
    0xb129a73eu, 0xe88235f5u, 0x2ebb4484u, 0xe99c7026u, 0xb45f7e41u, 0x3991d639u, 0x835339f4u,
    0x9c845f8bu, 0xbdf9283bu, 0x1ff897ffu, 0xde05980fu, 0xef2f118bu, 0x5a0a6d1fu, 0x6d367ecfu,
    0x27cb09b7u, 0x4f463f66u, 0x9e5fea2du, 0x7527bac7u, 0xebe5f17bu, 0x3d0739f7u, 0x8a5292eau,
    0x6bfb5fb1u, 0x1f8d5d08u, 0x56033046u, 0xfc7b6babu);

fn word_of_two_over_pi(position: u32) -> u32 {
    let first = min(position / 32u, 38u);
    let shift = position % 32u;
    return (TWO_OVER_PI[first] << shift) | ((TWO_OVER_PI[first + 1u] >> 1u) >> (31u - shift));
}

// As reduce_angle_f32, with 160 bits of the product.
fn reduce_angle_f64(x: f64) -> vec2<f64> {
    let parts = split_f64(x);
    let digits = uint64_from_f64(parts.x * 4503599627370496.0);
    let position = u32(parts.y + 10.0);
    var carry = vec2(0u);
    var top = vec3(0u);
    for (var word = 5u; word > 0u; word--) {
        let factor = word_of_two_over_pi(position + 32u * (word - 1u));
        let low = add64(mul_wide(digits.x, factor), vec2(carry.x, 0u));
        carry = add64(add64(mul_wide(digits.y, factor), vec2(low.y, 0u)), vec2(carry.y, 0u));
        top = vec3(top.yz, low.x);
    }
    let quarters = (top.z + 0x20000000u) >> 30u;
    let whole = f64_from_int64(vec2(top.y, top.z - (quarters << 30u)));
    let rest = whole + f64(top.x) * 2.3283064365386962890625e-10;
    return vec2(rest * 3.4061215800865545e-19, f64(quarters));
}
