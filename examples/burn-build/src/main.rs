//! Scores four actions for an observation, with a model that `build.rs` converted from ONNX.

use burn::prelude::*;

mod policy {
    include!(concat!(env!("OUT_DIR"), "/policy/src/model.rs"));
}

fn main() {
    let device = Device::flex();
    let model = policy::load(&device);
    let observation = Tensor::arange(0..16, &device).float().unsqueeze() / 16.0;
    let logits: Vec<f32> = model.forward(observation).try_into_vec_as().expect("floats");
    println!("{logits:?}");
}
