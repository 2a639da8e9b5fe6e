data: {total_batch_size: 16, batch_size: 4}
