"""Works out each asset's correction, intervals and drift alarms from its lab values."""
