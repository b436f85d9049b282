"""The optional Triton back end. Nothing else imports triton."""
