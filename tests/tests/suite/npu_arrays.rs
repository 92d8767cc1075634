//! The vendor's operators check no bounds, so an NPU's arrays must keep safe code within them.

use backfuse::{Backend, Context, DType, Error};
use backfuse_aclnn::Queue;

use crate::common::*;

#[test]
fn neither_overwritten_indices_nor_a_wider_view_reach_an_operator() {
    on_every_device(|on| {
        let ctx = Context::current(on.0)?;
        let Backend::Ascend(stream) = ctx.backend() else { return Ok(()) };
        let queue = Queue::new(&ctx, stream);
        let (table, places) = (queue.array(&on.tensor(&[1.0f32, 2.0], &[2, 1])), queue.places(2));
        assert_close(&table.rows(&places).into_tensor()?, &[1.0, 2.0]);
        places.values().assign(2usize)?;
        let words = queue.empty(&[1], DType::Bf16).words().copy();
        for array in [table.rows(&places), table.rows(&places.narrow(0, 0, 1)), words] {
            assert!(matches!(array.into_tensor(), Err(Error::Argument { op: "aclnn", .. })));
        }
        Ok(())
    });
}
