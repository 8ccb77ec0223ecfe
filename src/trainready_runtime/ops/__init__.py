"""Operations on packed batches that all backends share."""
