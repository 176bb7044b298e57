"""The torch side: public calls, argument checks, dispatch and reference ops. No device code."""
