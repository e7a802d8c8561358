// Functions for both float types. FLOAT stands for f32 or f64, and TERMS for the length of series
// that its precision needs. A GPU's own functions are too coarse, and undefined at the edges.

// Under fast math x == x is always true, so comparisons ask the bits too.
fn ordered_FLOAT(a: FLOAT, b: FLOAT) -> bool {
    return !(is_nan_FLOAT(a) | is_nan_FLOAT(b));
}

fn maximum_FLOAT(a: FLOAT, b: FLOAT) -> FLOAT {
    return select(select(b, a, a > b), a + b, is_nan_FLOAT(a) | is_nan_FLOAT(b));
}

fn minimum_FLOAT(a: FLOAT, b: FLOAT) -> FLOAT {
    return select(select(b, a, a < b), a + b, is_nan_FLOAT(a) | is_nan_FLOAT(b));
}

// The order of a sort, in which NaN is the greatest.
fn precedes_FLOAT(a: FLOAT, b: FLOAT) -> bool {
    return !is_nan_FLOAT(a) & (is_nan_FLOAT(b) | (a < b));
}

fn nan_FLOAT() -> FLOAT {
    return FLOAT(from_bits(0x7fc00000u));
}

fn infinity_FLOAT() -> FLOAT {
    return FLOAT(from_bits(0x7f800000u));
}

fn has_sign_FLOAT(x: FLOAT) -> bool {
    return bitcast<i32>(f32(x)) < 0;
}

fn uint64_from_FLOAT(x: FLOAT) -> vec2<u32> {
    let high = floor(abs(x) * 2.3283064365386962890625e-10);
    let size = vec2(u32(abs(x) - high * 4294967296.0), u32(high));
    return negate64_if(size, x < 0.0);
}

// s (1 + u/3 + u²/5 + …), which is atanh(s) for u = s², and atan(s) for u = -s². |u| < 0.18.
fn odd_series_FLOAT(s: FLOAT, u: FLOAT) -> FLOAT {
    var sum = FLOAT(0.0);
    for (var n = TERMS; n > 0; n--) {
        sum = (sum + 1.0 / FLOAT(2 * n + 1)) * u;
    }
    return s + s * sum;
}

fn log_FLOAT(x: FLOAT) -> FLOAT {
    let parts = split_FLOAT(x);
    let halved = parts.x > 1.4142135623730951;
    let fraction = select(parts.x, parts.x * 0.5, halved);
    let s = (fraction - 1.0) / (fraction + 1.0);
    let exponent = select(parts.y, parts.y + 1.0, halved);
    let result = exponent * 0.6931471805599453 + 2.0 * odd_series_FLOAT(s, s * s);
    let edge = select(select(x, nan_FLOAT(), x < 0.0), -infinity_FLOAT(), x == 0.0);
    return select(edge, result, is_finite_FLOAT(x) & (x > 0.0));
}

fn log1p_FLOAT(x: FLOAT) -> FLOAT {
    if (is_finite_FLOAT(x) & (abs(x) < 0.4)) {
        let s = x / (2.0 + x);
        return 2.0 * odd_series_FLOAT(s, s * s);
    }
    return log_FLOAT(1.0 + x);
}

// exp(x) - 1, for x that is not positive.
fn expm1_FLOAT(x: FLOAT) -> FLOAT {
    var sum = FLOAT(1.0);
    for (var n = TERMS; n > 1; n--) {
        sum = 1.0 + sum * x * (1.0 / FLOAT(n));
    }
    return select(exp_FLOAT(x) - 1.0, x * sum, x > -0.5);
}

// The sine of `angle` plus `quarters` right angles. |angle| <= π/4.
fn turned_sine_FLOAT(angle: FLOAT, quarters: u32) -> FLOAT {
    let square = angle * angle;
    var sine = FLOAT(1.0);
    var cosine = FLOAT(1.0);
    for (var n = TERMS / 2 + 1; n > 0; n--) {
        sine = 1.0 - sine * square * (1.0 / FLOAT(2 * n * (2 * n + 1)));
        cosine = 1.0 - cosine * square * (1.0 / FLOAT(2 * n * (2 * n - 1)));
    }
    let size = select(angle * sine, cosine, (quarters & 1u) != 0u);
    return select(size, -size, (quarters & 2u) != 0u);
}

fn shifted_sine_FLOAT(size: FLOAT, quarters: u32) -> FLOAT {
    var reduced = vec2(size, 0.0);
    if (is_finite_FLOAT(size) & (size > 0.785)) {
        reduced = reduce_angle_FLOAT(size);
    }
    let result = turned_sine_FLOAT(reduced.x, u32(reduced.y) + quarters);
    return select(nan_FLOAT(), result, is_finite_FLOAT(size));
}

fn atan2_FLOAT(y: FLOAT, x: FLOAT) -> FLOAT {
    let small = min(abs(x), abs(y));
    let large = max(abs(x), abs(y));
    let ratio = select(select(small / large, 1.0, small == large), 0.0, small == 0.0);
    let wide = ratio > 0.41421356237309503;
    let s = select(ratio, (ratio - 1.0) / (ratio + 1.0), wide);
    var angle = odd_series_FLOAT(s, -s * s);
    angle = select(angle, angle + 0.7853981633974483, wide);
    angle = select(angle, 1.5707963267948966 - angle, abs(y) > abs(x));
    angle = select(angle, 3.141592653589793 - angle, has_sign_FLOAT(x));
    angle = select(angle, -angle, has_sign_FLOAT(y));
    return select(angle, nan_FLOAT(), is_nan_FLOAT(x) | is_nan_FLOAT(y));
}

fn pow_FLOAT(a: FLOAT, b: FLOAT) -> FLOAT {
    let whole = !is_nan_FLOAT(b) & (b == floor(b));
    var size = FLOAT(1.0);
    if (whole & (b >= 0.0) & (b <= 64.0)) {
        // Squaring is exact whenever the result can be.
        var power = abs(a);
        for (var n = u32(b); n != 0u; n >>= 1u) {
            size = select(size, size * power, (n & 1u) != 0u);
            power *= power;
        }
    } else if (is_nan_FLOAT(a) | (abs(a) != 1.0)) {
        size = exp_FLOAT(b * log_FLOAT(abs(a)));
    }
    if (is_finite_FLOAT(a) & (a < 0.0) & !whole) {
        return nan_FLOAT();
    }
    let odd = whole & is_finite_FLOAT(b) & (floor(b * 0.5) != b * 0.5);
    return select(size, -size, odd & has_sign_FLOAT(a));
}

// Long division, in which every subtraction is exact.
fn rem_FLOAT(a: FLOAT, b: FLOAT) -> FLOAT {
    if (!is_finite_FLOAT(a) | is_nan_FLOAT(b) | (b == 0.0)) {
        return nan_FLOAT();
    }
    var rest = abs(a);
    var part = abs(b);
    var doublings = 0;
    for (; (doublings < 2100) & (part <= rest * 0.5); doublings++) {
        part *= 2.0;
    }
    for (; doublings >= 0; doublings--) {
        rest = select(rest, rest - part, part <= rest);
        part *= 0.5;
    }
    return select(rest, -rest, has_sign_FLOAT(a));
}

fn sigmoid_FLOAT(x: FLOAT) -> FLOAT {
    let small = exp_FLOAT(-abs(x));
    return select(1.0, small, x < 0.0) / (1.0 + small);
}

fn normal_cdf_FLOAT(x: FLOAT) -> FLOAT {
    return 0.5 + 0.5 * erf_FLOAT(x * 0.7071067811865476);
}

fn cubic_cdf_FLOAT(x: FLOAT) -> FLOAT {
    return sigmoid_FLOAT(1.5957691216057308 * x * (1.0 + 0.044715 * x * x));
}

fn gelu_slope_FLOAT(x: FLOAT) -> FLOAT {
    return normal_cdf_FLOAT(x) + x * exp_FLOAT(-0.5 * x * x) * 0.3989422804014327;
}

fn cubic_gelu_slope_FLOAT(x: FLOAT) -> FLOAT {
    let cdf = cubic_cdf_FLOAT(x);
    return cdf + x * cdf * (1.0 - cdf) * 1.5957691216057308 * (1.0 + 0.134145 * x * x);
}
