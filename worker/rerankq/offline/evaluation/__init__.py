"""`rerankq eval`: does a pipeline help, what does it cost, and can it be fooled?"""
