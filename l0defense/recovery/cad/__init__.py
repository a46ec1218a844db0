"""The compressive-sensing adaptive defence of Gupta, Chattopadhyay and Yadav, as functions on tensors."""
