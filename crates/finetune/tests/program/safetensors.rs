//! `backfuse::safetensors`, which only this crate of the workspace turns on.

use std::fs;

use backfuse::{
    DType, Device, Tensor,
    safetensors::{Error, File, save},
};

#[test]
fn every_dtype_and_layout_comes_back_on_every_device() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("all.safetensors");
    for device in backfuse_tests::devices().unwrap() {
        let make = |dtype: DType, shape: &[usize]| {
            let bytes = (0..shape.iter().product::<usize>() * dtype.size()).map(|at| u8::from(at % 3 == 0));
            Tensor::from_bytes(&bytes.collect::<Vec<_>>(), shape, dtype, device).unwrap()
        };
        let mut tensors: Vec<_> = [DType::Bool, DType::I16, DType::I32, DType::I64]
            .into_iter()
            .chain(DType::FLOATS)
            .map(|dtype| (dtype.to_string(), make(dtype, &[3, 5]).transpose(0, 1).unwrap()))
            .collect();
        tensors
            .extend([("scalar".into(), make(DType::F32, &[])), ("empty".into(), make(DType::Bool, &[0, 2]))]);
        save(&path, tensors.iter().map(|(name, tensor)| (name, tensor)), &[("a", "1"), ("b", "2")]).unwrap();

        let file = File::open(&path).unwrap();
        assert_eq!((file.names().len(), file.metadata("b"), file.metadata("c")), (9, Some("2"), None));
        let describe =
            |tensor: &Tensor| (tensor.shape().to_vec(), tensor.dtype(), tensor.to_bytes().unwrap());
        for (name, tensor) in &tensors {
            assert_eq!(describe(&file.read(name, device).unwrap()), describe(tensor));
        }
        assert!(matches!(file.read("absent", device), Err(Error::Missing { .. })));
    }
}

#[test]
fn a_file_that_its_header_does_not_describe_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bad.safetensors");
    let file = |dtype: &str, length: u64, end: u64| {
        let header = format!(r#"{{"x":{{"dtype":"{dtype}","shape":[{length}],"data_offsets":[0,{end}]}}}}"#);
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 8]].concat()
    };
    let whole = file("F32", 2, 8);
    let cut = (0..whole.len()).map(|length| whole[..length].to_vec());
    for bytes in
        cut.chain([file("F32", 3, 8), file("F32", 1, 4), file("F32", 1 << 40, 1 << 42), vec![255; 64]])
    {
        fs::write(&path, bytes).unwrap();
        assert!(matches!(File::open(&path), Err(Error::Damaged { .. })));
    }
    fs::write(&path, file("F64", 1, 8)).unwrap();
    assert!(File::open(&path).unwrap().read("x", Device::Cpu).unwrap_err().to_string().contains("is F64"));
}

#[test]
fn a_file_that_is_cut_short_while_it_is_open_gives_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("open.safetensors");
    save(&path, [("x", &Tensor::from_slice(&[1i32; 4096], &[4096], Device::Cpu).unwrap())], &[]).unwrap();
    let file = File::open(&path).unwrap();
    let earlier = file.bytes("x").unwrap();
    fs::write(&path, "").unwrap();
    assert!(matches!(file.read("x", Device::Cpu), Err(Error::Damaged { .. })));
    assert_eq!(earlier, 1i32.to_le_bytes().repeat(4096));
}

#[test]
fn a_failed_save_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let (path, plain) = (folder.path().join("kept.safetensors"), folder.path().join("plain"));
    let one = Tensor::from_slice(&[1.0f32], &[1], Device::Cpu).unwrap();
    save(&path, [("one", &one)], &[]).unwrap();
    let before = fs::read(&path).unwrap();
    fs::write(folder.path().join(".kept.safetensors~killed.partial"), "").unwrap();
    let too_large = one.broadcast_to(&[1 << 50]).unwrap();
    assert!(matches!(save(&path, [("a", &one), ("b", &too_large)], &[]), Err(Error::Tensor(_))));
    assert!(matches!(save(&path, [("a", &one), ("a", &one)], &[]), Err(Error::Name(_))));
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(folder.path()).unwrap().count()), (before, 1));

    fs::write(&plain, "").unwrap();
    assert_eq!(path.metadata().unwrap().permissions(), plain.metadata().unwrap().permissions());
}
