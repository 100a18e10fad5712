"""`XferkitECConnector`: encoder outputs, pushed between instances or shared through a store."""
