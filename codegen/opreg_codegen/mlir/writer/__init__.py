"""Writers of ODS and IRDL."""
