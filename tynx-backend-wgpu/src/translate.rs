//! A kernel in the language of each graphics API, so that any machine can check it for all three.

use std::error::Error as StdError;

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use tynx_burn::{Error, ErrorKind, Result};

type Translated = std::result::Result<String, Box<dyn StdError>>;

fn write(module: &naga::Module, language: &str) -> Translated {
    let validate = |capabilities| {
        Validator::new(ValidationFlags::all(), capabilities).validate(module).map_err(Box::new)
    };
    let to_hlsl = |shader_model, capabilities| -> Translated {
        let (mut text, pipeline) = (String::new(), Default::default());
        let options = hlsl::Options { shader_model, ..Default::default() };
        hlsl::Writer::new(&mut text, &options, &pipeline).write(
            module,
            &validate(capabilities)?,
            None,
        )?;
        Ok(text)
    };
    match language {
        "MSL" => {
            let options = msl::Options { lang_version: (2, 4), ..Default::default() };
            let info = validate(msl::supported_capabilities())?;
            Ok(msl::write_string(module, &info, &options, &Default::default())?.0)
        }
        "HLSL for FXC" => to_hlsl(hlsl::ShaderModel::V5_1, Capabilities::SHADER_FLOAT16_IN_FLOAT32),
        "HLSL for DXC" => {
            to_hlsl(hlsl::ShaderModel::V6_2, hlsl::supported_capabilities() - Capabilities::FLOAT64)
        }
        "SPIR-V" => {
            let options = spv::Options { lang_version: (1, 3), ..Default::default() };
            let words =
                spv::write_vec(module, &validate(spv::supported_capabilities())?, &options, None)?;
            Ok(words.iter().flat_map(|word| [format!("{word:08x}"), " ".into()]).collect())
        }
        _ => Err("expected MSL, HLSL for FXC, HLSL for DXC or SPIR-V".into()),
    }
}

/// The kernel in each of `languages`. SPIR-V comes as hexadecimal words.
pub fn translate(wgsl: &str, languages: &[String]) -> Result<Vec<String>> {
    let refuse = |message| Error::new(ErrorKind::Value, message);
    let module =
        naga::front::wgsl::parse_str(wgsl).map_err(|error| refuse(error.emit_to_string(wgsl)))?;
    let one = |language: &String| {
        write(&module, language).map_err(|error| refuse(format!("{language}: {error:?}")))
    };
    languages.iter().map(one).collect()
}
